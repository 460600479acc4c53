# One server with its private MongoDB, which the first start downloads. See docs/deploy.md.
name: muster

services:
  server:
    build: { context: ../.., dockerfile: deploy/docker/Dockerfile }
    hostname: server
    environment:
      MUSTER_ADVERTISE: ${SERVER_NAME:?set it to the name or address by which hosts reach this machine}
    ports: ["8883:8883", "8443:8443"]
    volumes: ["data:/var/lib/muster", "cache:/var/cache/muster"]
    restart: unless-stopped
    stop_grace_period: 2m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits: { nofile: 524288 }

volumes:
  data:
  cache:
