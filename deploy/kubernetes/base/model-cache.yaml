# The first pod to need a model downloads it here, and the others wait for its file lock.
# Set storageClassName to a class that several nodes can mount, such as one for NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
