FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release

FROM debian:bookworm-slim
# For `rediss://` URLs.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/product-service /usr/local/bin/
USER nobody
ENV LISTEN=0.0.0.0:3000
EXPOSE 3000
CMD ["product-service"]
