# Also publishes Triton's HTTP port. It has no key and does not check Host, so any web page that is
# open on a machine that can reach it can use the model. Name this file after one of the others:
#   docker compose -f docker/compose.yaml -f docker/compose.http.yaml up
services:
  triton:
    ports:
      - ${TRITON_BIND:-127.0.0.1}:8000:8000
