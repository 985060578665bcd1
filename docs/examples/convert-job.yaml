# Converts a checkpoint in four pods that share a ReadWriteMany volume with working file locks.
# A pod that is evicted or killed is replaced, and goes on from what was durable.
apiVersion: batch/v1
kind: Job
metadata:
  name: moeckpt-convert
spec:
  completionMode: Indexed
  completions: &parts 4
  parallelism: *parts
  backoffLimitPerIndex: 3
  # The old pod holds its part's lock until it has stopped.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Exit status 1 is a failed verification, which another try would only repeat.
      - action: FailJob
        onExitCodes: {containerName: convert, operator: In, values: [1]}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: convert
          # Any image with glibc will do. Here the binary lies on the volume.
          image: debian:stable-slim
          command: [/data/bin/moeckpt, convert, /data/Kimi-K2-Instruct, /data/kimi-k2-dist]
          args: [--to, megatron-dist, --verify, --part, auto]
          env:
            # Kubernetes sets JOB_COMPLETION_INDEX, but not the count. Keep it equal to completions.
            - {name: JOB_COMPLETIONS, value: "4"}
          resources:
            requests: {cpu: "16", memory: 8Gi}
            limits: {cpu: "16", memory: 8Gi}
          volumeMounts:
            - {name: checkpoints, mountPath: /data}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
