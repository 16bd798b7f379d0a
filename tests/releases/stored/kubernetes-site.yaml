format_version: 1
namespace: rl-team
registry: ghcr.io/me
bucket: s3://my-bucket/runs             # or gs://…, or a folder under a shared mount
secrets: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]   # names, added to the recipe's own
environment: {NCCL_IB_HCA: mlx5}        # for every node; a name that looks secret is refused
resources: {cpu: 24, memory_gib: 512, disk_gib: 800, extra: {rdma/ib: 1}}   # of each node
scratch: /scratch                       # on each node's own disk
mounts:                                 # at the same path here and on the nodes
  - {path: /mnt/team, claim: team}      # or nfs: SERVER:/PATH, or host_path; on Ray and Iris, the path alone
  - {path: /mnt/models, claim: models, read_only: true}

# KubeRay and Kinetic
kubernetes_secret: rl-recipes           # holds each secret under its name
image_pull_secret: registry
service_account: trainer
node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
tolerations: [{key: team, value: rl, effect: NoSchedule}]
annotations: {k8s.v1.cni.cncf.io/networks: rdma}
