# Gives the proxy a passfile of your own, for token logins and for applying other roles' work:
#   docker compose -f compose.yaml -f tokens.yaml up --detach
# Compose keeps the file's owner and mode, so: sudo install -o 10001 -m 400 YOUR_FILE secrets/pgpass
services:
  pgguard:
    environment:
      PGGUARD_PASSFILE: /run/secrets/pgpass
    secrets: [pgpass]

secrets:
  pgpass:
    file: ./secrets/pgpass
