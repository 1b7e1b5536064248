# rctun on every node. Edit rct0.toml and the image's name, and add the Secret: see kubernetes.md.
apiVersion: v1
kind: Namespace
metadata:
  name: rctun
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: rctun
  namespace: rctun
data:
  rct0.toml: |
    [interface]
    # With 192.0.2.7 on ib0, a node is 198.51.100.7.
    address = "198.51.100.0/24"
    host-from = "ib0"
    key-file = "/etc/rctun-key/cluster.key"
    encrypt = "require"

    [cluster]
    # Any two or three nodes, by their addresses on the RDMA network.
    join = ["192.0.2.1", "192.0.2.2"]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rctun
  namespace: rctun
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rctun
  # A rollout takes one node at a time, and stops at a daemon that does not last this long.
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rctun
      annotations:
        kubectl.kubernetes.io/default-container: rctun
        prometheus.io/scrape: "true"
        prometheus.io/port: "9755"
    spec:
      hostNetwork: true
      # The cluster's DNS may lie behind the tunnel.
      dnsPolicy: Default
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # Other nodes keep their packets for 10 s, and the next pod has to start in that time too.
      terminationGracePeriodSeconds: 3
      # As process 1, a program ignores SIGTERM unless it has a handler for it.
      shareProcessNamespace: true
      securityContext:
        # The daemon's group, which may read the key.
        fsGroup: 64755
      containers:
        - name: rctun
          image: localhost/rctun:0.2.0
          # Kubernetes gives capabilities to root alone, so setpriv changes the user and keeps two.
          # IPC_LOCK stands in for a limit on locked memory, which a pod cannot set.
          command:
            - sh
            - -ec
            - |
              id=64755 caps=-all,+net_admin,+ipc_lock
              chown $id:$id /run/rctun /var/lib/rctun
              exec setpriv --reuid $id --regid $id --clear-groups --no-new-privs \
                --bounding-set $caps --inh-caps $caps --ambient-caps $caps \
                rctun run --keep rct0
          env:
            # Lets libibverbs free the objects of a card that has been unplugged.
            - name: RDMAV_ALLOW_DISASSOC_DESTROY
              value: "1"
          securityContext:
            # Without a device plugin, the device cgroup lets no other container open /dev/infiniband.
            privileged: true
            readOnlyRootFilesystem: true
          # No limits: throttling or killing the daemon would hold up every pod on the node.
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
          # Both probes ask only whether this node's daemon answers.
          readinessProbe:
            exec:
              command: [rctun, wait, rct0, --count=0, --timeout=5]
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [rctun, wait, rct0, --count=0, --timeout=5]
            timeoutSeconds: 10
            # The daemon may wait this long for the address of host-from.
            initialDelaySeconds: 60
          volumeMounts:
            - {name: config, mountPath: /etc/rctun, readOnly: true}
            - {name: key, mountPath: /etc/rctun-key, readOnly: true}
            - {name: run, mountPath: /run/rctun}
            - {name: state, mountPath: /var/lib/rctun}
            - {name: infiniband, mountPath: /dev/infiniband}
        - name: metrics
          image: localhost/rctun:0.2.0
          args: [metrics, rct0, --listen, "0.0.0.0:9755"]
          ports:
            - {name: metrics, containerPort: 9755}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
          volumeMounts:
            # For rctun_needs_reload.
            - {name: config, mountPath: /etc/rctun, readOnly: true}
            - {name: run, mountPath: /run/rctun, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: rctun
        - name: key
          secret:
            secretName: rctun
            defaultMode: 288 # 0440
        # These two tell the next pod about the interface and the cluster.
        - name: run
          hostPath: {path: /run/rctun, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/rctun, type: DirectoryOrCreate}
        # The container's own /dev would lack a card that appears after its start.
        - name: infiniband
          hostPath: {path: /dev/infiniband, type: Directory}
