"""The daemon's HTTP server: routes, the status page, TLS and logins."""
