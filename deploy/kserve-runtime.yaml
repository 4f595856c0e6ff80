# Lets an InferenceService with `runtime: scull` serve an ONNX or Paddle model.
# Set `image` to where you pushed the one from the Containerfile. For GPUs, take its `gpu` target,
# and give the service the argument --device=gpu and a limit of nvidia.com/gpu.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: scull
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: onnx
      version: "1"
    - name: paddle
      version: "2"
  protocolVersions:
    - v2
    - grpc-v2
  containers:
    - name: kserve-container
      image: scull:latest
      args:
        - --model={{.Name}}=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
      resources:
        requests:
          cpu: "2"
          memory: 2Gi
        limits:
          cpu: "2"
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities:
          drop:
            - ALL
