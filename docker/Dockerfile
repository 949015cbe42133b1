# Build from the repository's root. The first has Triton, the backend and the proxy; the second only
# the program.
#   docker build --file docker/Dockerfile --tag wingbeat .
#   docker build --file docker/Dockerfile --tag wingbeat-small --target small .

ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.06-py3
ARG SMALL_IMAGE=debian:12-slim
ARG RUST_IMAGE=rust:1.95-slim
# The Ubuntu of Triton 24.10, so that the library asks for no newer glibc than that image has.
ARG BUILD_IMAGE=ubuntu:22.04

FROM $RUST_IMAGE AS rust

FROM $BUILD_IMAGE AS build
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

FROM $SMALL_IMAGE AS small
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /opt/wingbeat/bin/wingbeat /usr/local/bin/
# On this address it makes an API key, in /root/.local/state/wingbeat, unless it is given one.
ENV WINGBEAT_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 5000
ENTRYPOINT ["wingbeat"]
CMD ["serve"]

FROM $TRITON_IMAGE
COPY --from=build /opt/wingbeat /opt/wingbeat
# Also where a plain `tritonserver` looks, as FauxPilot's own compose file starts it.
RUN ln -s /opt/wingbeat/backends/* /opt/tritonserver/backends/
ENV PATH=/opt/wingbeat/bin:$PATH
EXPOSE 5000 8000 8001 8002
CMD ["wingbeat-launch", "triton"]
