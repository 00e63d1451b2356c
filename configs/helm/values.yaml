# A Secret with the keys admin-token and replica-key. If empty, the chart makes one with random
# values and keeps them across upgrades. Set it where charts are rendered without a cluster.
existingSecret: ""
imagePullSecrets: []

# Seconds between a pod leaving its Service and getting SIGTERM, for the news to reach everyone.
preStopSeconds: 5
# Seconds that open requests may then take: a proxy's, and those of a replica's that cannot move to
# another. The grace period is worked out from these two.
drainSeconds: 600

proxy:
  image: plimsoll-proxy:0.1.0
  count: 2
  policy: least_loaded
  # A Secret whose key api-keys holds the clients' keys, one a line. With no keys here or below,
  # clients need none.
  apiKeysSecret: ""
  # A [[key]] for each name, such as { search: { priority: high, tokens_per_minute: 200000 } }.
  # Each proxy pod applies the limits by itself, so the default two let a key use twice as much.
  keys: {}
  # A Secret that holds the secrets of each of those keys under its name, one a line.
  keysSecret: ""
  # Further Services in this namespace to balance, such as http://vllm:8000.
  services: []
  # Keys of [timeouts], such as { idle: 5m }.
  timeouts: {}
  # More of plimsoll.toml, such as a [queue] section.
  extraConfig: ""
  service:
    type: ClusterIP
    port: 80
  resources:
    requests: { cpu: "1", memory: 256Mi }
    # Room for max_buffered_bytes, which is 1GiB.
    limits: { memory: 2Gi }

replica:
  # Turn off to use only proxy.services.
  enabled: true
  image: plimsoll-cuda:0.1.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  count: 2
  # Turn off to run on CPUs.
  gpu: true
  # More flags for `plimsoll replica`.
  args: []
  # More environment variables, such as HF_TOKEN.
  env: []
  # Where models are downloaded. A shared volume spares each new pod the download.
  cache:
    emptyDir: {}
  resources:
    requests: { cpu: "2", memory: 8Gi }
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  # Needs plimsoll_load in the external metrics API; see docs/kubernetes.md.
  autoscaling:
    enabled: false
    min: 2
    max: 8
    # Requests in flight plus queued, for each replica.
    targetLoad: 32

# A PodMonitor for the Prometheus Operator.
podMonitor:
  enabled: false
