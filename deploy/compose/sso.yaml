# Adds single sign-on to the console, whose people then work under the role oncall:
#   OIDC_ISSUER=URL OIDC_CLIENT_ID=ID docker compose -f compose.yaml -f sso.yaml up --detach
# Register http://127.0.0.1:9434/oidc-callback with the provider, and store the client's secret:
#   sudo install -o 10001 -m 400 YOUR_FILE secrets/oidc-client-secret
services:
  console:
    environment:
      PGGUARD_CONSOLE_OIDC_ISSUER: ${OIDC_ISSUER:?set it to the provider's URL}
      PGGUARD_CONSOLE_OIDC_CLIENT_ID: ${OIDC_CLIENT_ID:?set it to the console's client}
      PGGUARD_CONSOLE_OIDC_CLIENT_SECRET: /run/secrets/oidc-client-secret
      PGGUARD_CONSOLE_DSN: postgresql://oncall@postgres:5432/app
      PGPASSWORD: ${ONCALL_PASSWORD:-oncall}
    secrets: [oidc-client-secret]

secrets:
  oidc-client-secret:
    file: ./secrets/oidc-client-secret
