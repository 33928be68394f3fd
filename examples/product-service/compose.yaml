# For development: the password is no secret, and every port is open to this machine alone.
x-service: &service
  build: .
  environment:
    DATABASE_URL: postgres://postgres:secret@postgres/postgres
    REDIS_URL: redis://redis
    RUST_LOG: info,cachekit=debug
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started

services:
  one:
    <<: *service
    ports: ["127.0.0.1:3001:3000"]

  two:
    <<: *service
    ports: ["127.0.0.1:3002:3000"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: secret
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username postgres
      interval: 1s
      retries: 60

  redis:
    image: redis:7
    ports: ["127.0.0.1:6379:6379"]
