# The table server on PostgreSQL, and a nightly job that tunes what the fleet misses.
# It needs a Secret named gemm-dispatch, and your own image names. docs/deployment.md has the steps.
apiVersion: v1
kind: Service
metadata:
  name: gemm-dispatch-postgres
spec:
  clusterIP: None
  selector: {app: gemm-dispatch-postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gemm-dispatch-postgres
spec:
  serviceName: gemm-dispatch-postgres
  selector:
    matchLabels: {app: gemm-dispatch-postgres}
  template:
    metadata:
      labels: {app: gemm-dispatch-postgres}
    spec:
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: tuner}
            - {name: PGDATA, value: /var/lib/postgresql/data/tables}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: gemm-dispatch, key: database-password}}
          ports: [{containerPort: 5432}]
          readinessProbe:
            exec: {command: [pg_isready, -U, tuner, -h, 127.0.0.1]}
          resources:
            requests: {memory: 512Mi}
            limits: {memory: 2Gi}
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 10Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: gemm-dispatch
spec:
  selector: {app: gemm-dispatch}
  ports: [{port: 8642, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemm-dispatch
spec:
  replicas: 2
  selector:
    matchLabels: {app: gemm-dispatch}
  template:
    metadata:
      labels: {app: gemm-dispatch}
    spec:
      containers:
        - name: server
          image: gemm-dispatch-server
          env:
            - {name: TUNER_DATABASE, value: "postgresql://tuner@gemm-dispatch-postgres/tuner"}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: gemm-dispatch, key: database-password}}
            - name: TUNER_TOKEN
              valueFrom: {secretKeyRef: {name: gemm-dispatch, key: token}}
            - name: TUNER_HOST_TOKEN
              valueFrom: {secretKeyRef: {name: gemm-dispatch, key: host-token}}
          ports: [{name: http, containerPort: 8642}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # /healthz fails while the database is down, but lookups go on then. So these ask for a page that needs none.
          readinessProbe:
            httpGet: {path: /openapi.json, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /openapi.json, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: gemm-dispatch-tune
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          # Rows are for the GPU that measured them, so run one job for each kind of GPU.
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
          containers:
            - name: tune
              image: vllm-gemm-dispatch-tuner
              command: [tuner, sweep, --from-misses, "http://gemm-dispatch:8642", --budget, 20m, --push, --channel, canary]
              env:
                - {name: TUNER_PUBLISHER, value: nightly}
                - name: TUNER_TOKEN
                  valueFrom: {secretKeyRef: {name: gemm-dispatch, key: token}}
              resources:
                limits: {nvidia.com/gpu: 1, memory: 48Gi}
                requests: {cpu: 8, memory: 16Gi}
