# A cluster on one machine's CPUs, at 127.0.0.1:8000 and 127.0.0.1:50051:
#   docker compose -f deploy/compose.yaml up --build --wait
# It has no keys and no TLS, so its ports are open to this machine alone.
name: tandem

x-tandem: &tandem
  image: tandem:0.1.0
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  depends_on: [etcd]
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
    interval: 5s
    start_period: 30m

x-node: &node
  <<: *tandem
  volumes: ["cache:/cache"]
  environment:
    TANDEM_ETCD: http://etcd:2379
    TANDEM_ETCD_WAIT: 1m
    TANDEM_LISTEN: 0.0.0.0:7000
    TANDEM_HTTP: 0.0.0.0:8000
    TANDEM_INSECURE: "true"
    # Both nodes claim from one machine's memory.
    TANDEM_DEVICE_ID: host/cpu
    TANDEM_MODEL: ${TANDEM_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    TANDEM_THREADS: ${TANDEM_THREADS:-1}
    TANDEM_KV_MEMORY: ${TANDEM_KV_MEMORY:-512MiB}
    HF_TOKEN:

services:
  etcd:
    image: quay.io/coreos/etcd:v3.5.21
    restart: unless-stopped
    command:
      - /usr/local/bin/etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    volumes: ["etcd:/data"]
  router:
    <<: *tandem
    build: {context: .., dockerfile: deploy/Dockerfile}
    command:
      - router
      - --etcd=http://etcd:2379
      - --etcd-wait=1m
      - --http=[::]:8000
      - --grpc=[::]:50051
      - --insecure
      # Other containers call it by this name. Any further name could be a web page's.
      - --allowed-host=router,host.docker.internal
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
  prefill:
    <<: *node
    command: [node, --role=prefill, "--advertise=prefill:7000"]
  decode:
    <<: *node
    command: [node, --role=decode, "--advertise=decode:7000"]

volumes:
  cache:
  etcd:
