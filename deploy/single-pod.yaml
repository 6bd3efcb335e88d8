# The whole server in one pod. It needs the image and the Secret of docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 50  # the pause, the drain, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: splitserve:0.1.0
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=30
            - --log-format=json
          env:
            - name: SPLITSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: splitserve, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # half an hour to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # not /health: the server replaces a failed instance, and keeps its streams
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # requests keep arriving until every node has dropped this pod
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {cpu: "2", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: splitserve
spec:
  selector:
    app.kubernetes.io/name: splitserve
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8000, targetPort: http}
