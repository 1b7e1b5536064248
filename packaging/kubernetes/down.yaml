# Removes rct0, its guard routes and its state from every node, once the DaemonSet rctun is deleted.
# A pod is ready when its node is clean.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rctun-down
  namespace: rctun
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rctun-down
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rctun-down
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      shareProcessNamespace: true
      initContainers:
        - name: down
          image: localhost/rctun:0.2.0
          command: [sh, -ec, "rctun down rct0; rm -f /var/lib/rctun/rct0.members"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # The folders belong to the daemon's user.
              add: [NET_ADMIN, DAC_OVERRIDE]
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/rctun, readOnly: true}
            - {name: run, mountPath: /run/rctun}
            - {name: state, mountPath: /var/lib/rctun}
      containers:
        # A DaemonSet restarts a pod that ends.
        - name: idle
          image: localhost/rctun:0.2.0
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
      volumes:
        - name: config
          configMap:
            name: rctun
        - name: run
          hostPath: {path: /run/rctun, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/rctun, type: DirectoryOrCreate}
