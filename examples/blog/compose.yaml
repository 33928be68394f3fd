# For development: the password is no secret, and every port is open to this machine alone.
services:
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
