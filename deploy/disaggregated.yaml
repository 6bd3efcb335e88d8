# A router, with prefill and decode instances that scale apart. It needs the image and the Secret of
# docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: splitserve
data:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: splitserve
spec:
  selector:
    app.kubernetes.io/name: splitserve
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For instances. The router is ready only once one has joined, so they must reach it before that.
apiVersion: v1
kind: Service
metadata:
  name: splitserve-join
spec:
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: splitserve
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-router
spec:
  # Instances join one router at a time. More than one need etcd.
  replicas: 1
  strategy: {type: Recreate}
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: router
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
        - name: router
          image: splitserve:0.1.0
          args:
            - router
            - $(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=30
            - --log-format=json
          env:
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: splitserve, key: model}
            - name: SPLITSERVE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: cluster-token}
            - name: SPLITSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: splitserve, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # not /health, which waits for an instance
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # not /health: a restart would end the streams that wait for an instance
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # requests keep arriving until every node has dropped this pod
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-prefill
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 45  # the drain, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prefill
          image: splitserve:0.1.0
          args:
            - instance
            - $(MODEL)
            - --role=prefill
            - --join=http://splitserve-join:8000
            - --join-timeout=600
            - --node-ip=$(POD_IP)
            - --probe-port=8001
            - --drain-timeout=30
            - --log-format=json
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: splitserve, key: model}
            - name: SPLITSERVE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: cluster-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: hf-token, optional: true}
          ports:
            - {name: probes, containerPort: 8001}
          startupProbe:  # half an hour to download, load and join
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # not /health: an instance waits out the router's absence
            httpGet: {path: /live, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: splitserve-decode
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: splitserve
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 45  # the drain, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: decode
          image: splitserve:0.1.0
          args:
            - instance
            - $(MODEL)
            - --role=decode
            - --join=http://splitserve-join:8000
            - --join-timeout=600
            - --node-ip=$(POD_IP)
            - --probe-port=8001
            - --drain-timeout=30
            - --log-format=json
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: splitserve, key: model}
            - name: SPLITSERVE_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: cluster-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: splitserve, key: hf-token, optional: true}
          ports:
            - {name: probes, containerPort: 8001}
          startupProbe:  # half an hour to download, load and join
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # not /health: an instance waits out the router's absence
            httpGet: {path: /live, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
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
# Only these pods have any need of control and KV connections.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: splitserve-instances
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: splitserve
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: splitserve
