# Three servers and a three-member replica set. On one machine it survives the loss of a process, not of the machine.
# See docs/deploy.md.
name: muster-cluster

x-mongo: &mongo
  image: mongo:8.0
  # Members prove themselves to each other with a key file, which mongod takes only if it is private.
  entrypoint:
    - sh
    - -ec
    - |
      install -m 400 -o mongodb /dev/null /run/replica.key
      printenv REPLICA_KEY > /run/replica.key
      exec docker-entrypoint.sh mongod --replSet muster --keyFile /run/replica.key --bind_ip_all --wiredTigerCacheSizeGB 1
  environment: &mongo-environment
    REPLICA_KEY: ${MONGO_PASSWORD:?set it to the output of openssl rand -hex 32}
    # The image's setting turns on per-CPU caches, with which mongod exits on Linux 6.19 to 7.0.13 (SERVER-121912).
    GLIBC_TUNABLES: glibc.pthread.rseq=1
  networks: [database]
  restart: unless-stopped
  stop_grace_period: 1m

x-server: &server
  build: { context: ../.., dockerfile: deploy/docker/Dockerfile }
  networks: [default, database]
  restart: unless-stopped
  stop_grace_period: 2m
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits: { nofile: 524288 }

x-database: &database
  MUSTER_MONGODB_URI: mongodb://muster:${MONGO_PASSWORD}@mongo-1,mongo-2,mongo-3/muster?replicaSet=muster&authSource=admin

# The first server makes the CA. The others copy it, once.
x-later-server: &later-server
  <<: *server
  entrypoint:
    - sh
    - -ec
    - |
      cd "$$MUSTER_DATA_DIR"
      [ -e ca-key.pem ] || { install -m 600 /mnt/server-1/ca-key.pem ca-key.new && mv ca-key.new ca-key.pem; }
      exec tini -- muster server
  depends_on:
    server-1: { condition: service_healthy }

services:
  mongo-1:
    <<: *mongo
    environment:
      <<: *mongo-environment
      MONGO_INITDB_ROOT_USERNAME: muster
      MONGO_INITDB_ROOT_PASSWORD: ${MONGO_PASSWORD}
    volumes: ["mongo-1:/data/db"]
  mongo-2:
    <<: *mongo
    volumes: ["mongo-2:/data/db"]
  mongo-3:
    <<: *mongo
    volumes: ["mongo-3:/data/db"]

  # Forms the set at the first start, and ends once it has a primary.
  replica-set:
    image: mongo:8.0
    entrypoint:
      - sh
      - -c
      - |
        for try in $$(seq 60); do
          mongosh --quiet --host mongo-1 --eval '
            db.getSiblingDB("admin").auth("muster", process.env.MONGO_PASSWORD);
            const members = [1, 2, 3].map((n) => ({ _id: n, host: "mongo-" + n + ":27017" }));
            if (!db.hello().setName) rs.initiate({ _id: "muster", members });
            quit(db.hello().primary ? 0 : 1);
          ' && exit
          sleep 2
        done
        exit 1
    environment:
      MONGO_PASSWORD: ${MONGO_PASSWORD}
    networks: [database]
    depends_on: [mongo-1, mongo-2, mongo-3]

  # A server tells clients the ports that it listens on, so each is published under its own number.
  server-1:
    <<: *server
    hostname: server-1
    environment:
      <<: *database
      MUSTER_ADVERTISE: ${SERVER_NAME:?set it to the name or address by which hosts reach this machine}
      MUSTER_PORT: 8883
      MUSTER_HTTP_PORT: 8443
    ports: ["8883:8883", "8443:8443"]
    volumes: ["server-1:/var/lib/muster"]
    depends_on:
      replica-set: { condition: service_completed_successfully }
  server-2:
    <<: *later-server
    hostname: server-2
    environment:
      <<: *database
      MUSTER_ADVERTISE: ${SERVER_NAME}
      MUSTER_PORT: 8884
      MUSTER_HTTP_PORT: 8444
    ports: ["8884:8884", "8444:8444"]
    volumes: ["server-2:/var/lib/muster", "server-1:/mnt/server-1:ro"]
  server-3:
    <<: *later-server
    hostname: server-3
    environment:
      <<: *database
      MUSTER_ADVERTISE: ${SERVER_NAME}
      MUSTER_PORT: 8885
      MUSTER_HTTP_PORT: 8445
    ports: ["8885:8885", "8445:8445"]
    volumes: ["server-3:/var/lib/muster", "server-1:/mnt/server-1:ro"]

networks:
  database: { internal: true }

volumes:
  mongo-1:
  mongo-2:
  mongo-3:
  server-1:
  server-2:
  server-3:
