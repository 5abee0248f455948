# The PCASynth engine, for CUDA or the CPU. `pcasynth build-image` builds it; by hand, from the repository's root:
#   docker build --file Docker/Dockerfile --tag pca-synth:0.2.0 .
# The base image needs only Python 3.11 with venv, since torch's wheels bring the CUDA libraries.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS libraries
# "cuda", "cuda126" or "cpu"
ARG TORCH=cuda
COPY Docker /recipe
COPY PCASynth/pca_synth/requirements.txt /recipe/
# With wheels in Docker/wheels, nothing is downloaded.
RUN python3 -m venv /opt/pcasynth \
 && if [ -d /recipe/wheels ]; then from="--no-index --find-links /recipe/wheels"; \
    elif [ "$TORCH" = cpu ]; then from="--extra-index-url https://download.pytorch.org/whl/cpu"; \
    elif [ "$TORCH" = cuda126 ]; then from="--extra-index-url https://download.pytorch.org/whl/cu126"; fi \
 && /opt/pcasynth/bin/pip install --no-cache-dir --no-compile $from --constraint /recipe/constraints.txt \
      --requirement /recipe/requirements.txt
COPY PCASynth/pca_synth /engine/pca_synth
# A container has no network, so the image holds the pretrained weights: those in Docker/weights, or a download.
RUN mkdir /opt/pcasynth/weights \
 && if [ -d /recipe/weights ]; then cp /recipe/weights/* /opt/pcasynth/weights; \
    elif [ ! -d /recipe/wheels ]; then cp "$(PYTHONPATH=/engine /opt/pcasynth/bin/python -c \
      'from pca_synth.networks.pretrained import locate_weights; print(locate_weights())')" /opt/pcasynth/weights; fi
RUN PYTHONPATH=/engine /opt/pcasynth/bin/python /recipe/compile_bytecode.py \
 && chmod -R a+rX /engine /opt/pcasynth/weights

FROM ${BASE_IMAGE}
COPY --from=libraries /opt/pcasynth /opt/pcasynth
COPY --from=libraries /engine /opt/pcasynth-engine
# The container may run as any user, with nothing writable but /tmp and its results.
ENV PYTHONPATH=/opt/pcasynth-engine LANG=C.UTF-8 HOME=/tmp USER=pcasynth NUMBA_CACHE_DIR=/tmp/numba \
    PCASYNTH_WEIGHTS=/opt/pcasynth/weights
ARG TORCH=cuda
ARG VERSION=0.2.0
RUN /opt/pcasynth/bin/python -c "import pca_synth; assert pca_synth.__version__ == '${VERSION}'" \
 && useradd --uid 1000 --no-create-home pcasynth
LABEL org.opencontainers.image.title="pca-synth" org.opencontainers.image.version="${VERSION}" pca-synth.torch="${TORCH}"
USER 1000
WORKDIR /tmp
ENTRYPOINT ["/opt/pcasynth/bin/python", "-m", "pca_synth"]
CMD ["--help"]
