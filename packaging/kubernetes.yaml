# A cluster of three nodes. Push the image of the Dockerfile, and name it in both places below. Then:
#
#   wasmgrid certs certs
#   kubectl create secret generic wasmgrid-node --from-file certs/node.pem
#   kubectl create secret generic wasmgrid-admin --from-file certs/admin.pem
#   kubectl apply --filename kubernetes.yaml
#
# Clients in the same Kubernetes cluster connect to wasmgrid:7401, or wasmgrid.NAMESPACE.svc:7401.

apiVersion: v1
kind: Service
metadata:
  name: wasmgrid
spec:
  clusterIP: None
  # A node is ready only after it has found the others.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: wasmgrid }
  ports:
    - { name: grid, port: 7401, protocol: UDP }
    - { name: http, port: 7402 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: wasmgrid
spec:
  serviceName: wasmgrid
  replicas: 3
  # One node alone never gets ready. An upgrade still takes them one at a time.
  podManagementPolicy: Parallel
  updateStrategy: { type: RollingUpdate }
  selector:
    matchLabels: &labels { app.kubernetes.io/name: wasmgrid }
  template:
    metadata:
      labels: *labels
    spec:
      # On SIGTERM a node hands its primaries over first.
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 7401
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      # Each pod has a host name of its own, so wasmgrid cannot tell that two share a machine.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: { matchLabels: *labels }
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: node
          image: wasmgrid:0.1.0
          env:
            - name: WASMGRID_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            # Empty, and so no zone, unless Kubernetes copies this label from the machine to the pod.
            - name: WASMGRID_ZONE
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['topology.kubernetes.io/zone']" } }
            - name: WASMGRID_ADVERTISE
              value: $(WASMGRID_NAME).wasmgrid.$(NAMESPACE).svc:7401
            - name: WASMGRID_JOIN
              value: wasmgrid-0.wasmgrid:7401,wasmgrid-1.wasmgrid:7401,wasmgrid-2.wasmgrid:7401
            - name: WASMGRID_LOG_FORMAT
              value: json
          ports:
            - { name: grid, containerPort: 7401, protocol: UDP }
            - { name: http, containerPort: 7402 }
          # A node takes three quarters of the memory limit. A limit on the processor would stall its heartbeats.
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 4Gi }
          # Reading the rows back from disk can take minutes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            failureThreshold: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: certs, mountPath: /certs, readOnly: true }
      volumes:
        - name: certs
          secret: { secretName: wasmgrid-node, defaultMode: 288 } # 0440
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 12Gi } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: wasmgrid
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: wasmgrid }
---
# Forms the cluster, which is harmless to repeat.
apiVersion: batch/v1
kind: Job
metadata:
  name: wasmgrid-init
spec:
  backoffLimit: 20
  # A job cannot be changed, so it goes before the next `kubectl apply`.
  ttlSecondsAfterFinished: 60
  template:
    spec:
      restartPolicy: OnFailure
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 7401
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: init
          image: wasmgrid:0.1.0
          args: [init]
          env:
            - { name: WASMGRID_ADDRESS, value: "wasmgrid:7401" }
            - { name: WASMGRID_CREDENTIALS, value: /certs/admin.pem }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: certs, mountPath: /certs, readOnly: true }
      volumes:
        - name: certs
          secret: { secretName: wasmgrid-admin, defaultMode: 288 }
