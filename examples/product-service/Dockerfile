ARG BUILD_IMAGE=rust:1-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM $BUILD_IMAGE AS build
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN cargo build --profile "$PROFILE" && cp target/*/product-service /

FROM $RUN_IMAGE
# For `rediss://` URLs.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /product-service /usr/local/bin/
USER nobody
ENV LISTEN=0.0.0.0:3000
EXPOSE 3000
CMD ["product-service"]
