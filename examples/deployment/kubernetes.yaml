# Untested: this has never been applied to a cluster. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  replicas: 1
  selector:
    matchLabels: {app: headrace}
  template:
    metadata:
      labels: {app: headrace}
    spec:
      # This covers the preStop pause, --shutdown-timeout, and the last writes to a KV pool.
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: headrace
          image: YOUR_IMAGE
          args: ["Qwen/Qwen3-8B", "--port=8000", "--public-metrics", "--shutdown-timeout=30"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: headrace, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:  # The port opens only when the model is ready. This allows 30 minutes.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # After SIGTERM new requests get a 503, so the Service must stop sending them first.
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: headrace-cache}
        - name: shm  # NCCL needs it when there are several GPUs.
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  selector: {app: headrace}
  ports:
    - {name: http, port: 8000, targetPort: http}
