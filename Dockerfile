FROM python:3.11-bookworm AS build
# 1 makes a failed compile an error, where pip would go on with the slower uncompiled source.
ARG PGGUARD_COMPILE=1
# '.[otel]' adds tracing, and '.[mcp]' the MCP server.
ARG PGGUARD_INSTALL=.
WORKDIR /src
COPY pyproject.toml setup.py README.md ./
COPY config config
COPY pgguard pgguard
RUN python -m venv /opt/pgguard
RUN /opt/pgguard/bin/pip install --no-cache-dir "$PGGUARD_INSTALL"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/pgguard /opt/pgguard
ENV PATH=/opt/pgguard/bin:$PATH
ENV PGGUARD_LISTEN=0.0.0.0:6433
ENV PGGUARD_METRICS=0.0.0.0:9433
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 6433 9433
# Not /readyz: restarting pgguard does not bring Postgres back.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
    CMD python -c "import http.client as h; c = h.HTTPConnection('127.0.0.1:${PGGUARD_METRICS##*:}'); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"
ENTRYPOINT ["pgguard"]
CMD ["serve"]
