# The DICOM node. SITE is a directory that holds site.toml, with host = "0.0.0.0", and its models and spool:
#   SITE=/srv/pcasynth OWNER="$(id -u):$(id -g)" docker compose --file Docker/compose.node.yaml up --detach
# Set ADDRESS to one of this computer's network addresses, to let other computers send.
services:
  node:
    image: pca-synth:0.2.0
    command: [serve, /site/site.toml]
    user: ${OWNER:-1000:1000}
    restart: unless-stopped
    init: true
    ports: ["${ADDRESS:-127.0.0.1}:11112:11112"]
    read_only: true
    tmpfs: ["/tmp:rw,exec,mode=1777"]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    volumes:
      - type: bind
        source: ${SITE:?the directory of site.toml}
        target: /site
