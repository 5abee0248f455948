# For running the engine by hand. From the repository's root, with an existing folder for the results:
#   DATA=/path/to/data OUT=/path/to/results OWNER="$(id -u):$(id -g)" docker compose --file Docker/compose.yaml \
#     run --rm gpu run /data/contoured --population /data/population --out /out/project
# The service `cpu` is the same without a GPU.
x-engine: &engine
  image: pca-synth:0.2.0
  build:
    context: ..
    dockerfile: Docker/Dockerfile
  user: ${OWNER:-1000:1000}
  network_mode: none
  read_only: true
  tmpfs: ["/tmp:rw,exec,mode=1777"]
  shm_size: 8gb
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  volumes:
    - type: bind
      source: ${DATA:?the folder of scans}
      target: /data
      read_only: true
    - type: bind
      source: ${OUT:?the folder for results}
      target: /out

services:
  cpu: *engine
  gpu:
    <<: *engine
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
