# Triton with the Wingbeat backend, and the proxy. Build it from the repository's root:
#   docker build --file docker/Dockerfile --tag wingbeat .

# 24.10 holds Triton 2.51, the release that the tests run.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:24.10-py3

FROM rust:1.95-slim AS rust

# That image's Ubuntu, so that the library asks for no newer glibc than it has.
FROM ubuntu:22.04 AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential ca-certificates python3-venv
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/root/.cache/wingbeat \
    --mount=type=cache,target=/source/target \
    mkdir /opt/wingbeat && tar -xf "$(scripts/package)" --strip-components=1 -C /opt/wingbeat

FROM $TRITON_IMAGE
COPY --from=build /opt/wingbeat /opt/wingbeat
# Also where a plain `tritonserver` looks, as FauxPilot's own compose file starts it.
RUN ln -s /opt/wingbeat/backends/* /opt/tritonserver/backends/
ENV PATH=/opt/wingbeat/bin:$PATH
EXPOSE 5000 8000 8001 8002
CMD ["wingbeat-launch", "triton"]
