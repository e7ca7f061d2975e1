# Traefik in front of two instances:
#   traefik --entryPoints.web.address=:8000 --providers.file.filename=traefik-routes.yaml
# The service needs: DRAIN_GRACE=30s
#
# The service then serves on for at least 5 s after the signal, and Traefik notices within 1 s.
http:
  routers:
    web:
      rule: PathPrefix(`/`)
      service: web
  services:
    web:
      loadBalancer:
        # The default interval is 30 s, which is longer than the whole stop.
        healthCheck: {path: /readyz, interval: 1s, timeout: 900ms}
        servers:
          - url: http://127.0.0.1:8081
          - url: http://127.0.0.1:8082
