# The weights take about 70 GB. Every node mounts the claim, so its class must offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  storageClassName: shared
  resources:
    requests: {storage: 200Gi}
