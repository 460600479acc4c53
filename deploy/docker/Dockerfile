# From the repository's root: docker build --file deploy/docker/Dockerfile --tag muster .
# The private MongoDB needs 64-bit glibc, so Alpine and 32-bit Arm will not do.
FROM node:22-bookworm-slim AS build
WORKDIR /opt/muster
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts --no-audit --no-fund
COPY . .
RUN npm run build && npm prune --omit=dev --ignore-scripts --no-audit --no-fund

FROM node:22-bookworm-slim
# curl makes the health check, and brings the libraries that mongod needs. tini reaps what child processes leave.
RUN apt-get update \
  && apt-get install --yes --no-install-recommends ca-certificates curl tini \
  && rm -rf /var/lib/apt/lists/* \
  && install -d -m 700 -o node -g node /var/lib/muster /var/cache/muster \
  && ln -s /opt/muster/dist/cli/main.js /usr/local/bin/muster
WORKDIR /opt/muster
COPY --from=build /opt/muster/package.json ./
COPY --from=build /opt/muster/node_modules node_modules
COPY --from=build /opt/muster/dist dist
USER node
ENV MUSTER_DATA_DIR=/var/lib/muster MUSTER_LISTEN=0.0.0.0 MUSTER_HTTP_PORT=8443 XDG_CACHE_HOME=/var/cache
VOLUME /var/lib/muster
EXPOSE 8883 8443
# The check sends no secret, and the certificate may be your own, for another name.
HEALTHCHECK --interval=10s --start-period=5m \
  CMD curl --fail --silent --show-error --insecure --noproxy '*' "https://127.0.0.1:$MUSTER_HTTP_PORT/readyz"
ENTRYPOINT ["tini", "--", "muster"]
CMD ["server"]
