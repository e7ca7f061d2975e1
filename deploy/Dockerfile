# From the root of the repository: docker build -f deploy/Dockerfile -t app .
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --workspace --all-features --example axum_service --example postgres_worker

FROM debian:bookworm-slim
# The authorities that a DATABASE_URL with sslmode=verify-full trusts.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/examples/axum_service /usr/local/bin/web
COPY --from=build /src/target/release/examples/postgres_worker /usr/local/bin/worker
USER 65534
ENV HOST=0.0.0.0 PORT=8080
EXPOSE 8080

# DRAIN_GRACE is not set here, because it would override the grace of whatever platform runs the
# image. Set it where you set the platform's own timeout.
STOPSIGNAL SIGTERM

# The exec form makes the service PID 1. A shell in between would keep the signal to itself.
CMD ["/usr/local/bin/web"]
