# docker build --tag splitserve .
# docs/deploying.md has the arguments, and says how far this file has been checked.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/splitserve
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY cmake cmake
COPY csrc csrc
COPY src src
ARG EXTRAS=etcd
ARG PIP_EXTRA_INDEX_URL
# The tested release. A newer one may come only as a CUDA build, of several gigabytes.
ARG TORCH=2.13.0
RUN /opt/splitserve/bin/pip install --no-cache-dir "torch==${TORCH}" \
    || echo "torch ${TORCH} can't be installed here, so pip will choose a release"
RUN SPLITSERVE_REQUIRE_NATIVE=1 /opt/splitserve/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python
ARG PACKAGES=""
RUN if [ -n "${PACKAGES}" ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends ${PACKAGES} \
        && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 10001 --user-group --create-home --home-dir /data splitserve
COPY --from=build /opt/splitserve /opt/splitserve
# Models and compiled GPU kernels are cached under the home folder.
ENV PATH=/opt/splitserve/bin:$PATH HOME=/data
# By number, or Kubernetes can't tell that it is not root.
USER 10001:10001
WORKDIR /data
EXPOSE 8000
# tini reaps orphans, and signals the command alone, so that its ranks live on while it drains.
ENTRYPOINT ["tini", "--", "splitserve"]
CMD ["--help"]
