# Trains on two worker pods, and then removes them. It needs KubeRay 1.6 or later.
# Put the Dockerfile's image where Kubernetes can pull it, name it below, and run:
#
#   kubectl apply --filename examples/deploy/rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: oarlock-checkpoints
spec:
  accessModes: [ReadWriteMany] # each device writes its own part of a checkpoint
  resources:
    requests:
      storage: 1Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: oarlock-train
spec:
  entrypoint: oarlock run --cpu 4 /app/train.py /checkpoints/train
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300" # for a last checkpoint, when the job is stopped
  backoffLimit: 2 # if the head is lost, a new cluster resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the driver runs here, and no device
      template:
        spec:
          terminationGracePeriodSeconds: &grace 330
          securityContext: &owner
            fsGroup: 1000
          containers:
            - name: head
              image: &image oarlock-train:0.1.0
              # Deleting the RayJob stops the job and removes the pods at once. So each pod keeps
              # Ray running for as long as it has a part of the job, which is writing a checkpoint.
              lifecycle: &linger
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - while grep -Eqsa '^ray::(DeviceActor|JobSupervisor)' /proc/[0-9]*/cmdline; do sleep 1; done
              resources:
                limits: {cpu: "1", memory: 4Gi}
              volumeMounts: &mounts
                - {name: checkpoints, mountPath: /checkpoints}
          volumes: &volumes
            - name: checkpoints
              persistentVolumeClaim: {claimName: oarlock-checkpoints}
    workerGroupSpecs:
      - groupName: devices
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            securityContext: *owner
            containers:
              - name: worker
                image: *image
                lifecycle: *linger
                resources:
                  limits: {cpu: "2", memory: 4Gi}
                volumeMounts: *mounts
            volumes: *volumes
