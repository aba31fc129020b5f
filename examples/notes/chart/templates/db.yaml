apiVersion: v1
kind: Service
metadata: {name: db}
spec:
  selector: {app: db}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 512Mi}}}
  template:
    metadata:
      labels: {app: db}
      annotations:
        io.tcx.domain: "{{ .Values.tcx.db.domain }}"
        io.tcx.grant: "{{ .Values.tcx.db.grant }}"
        io.tcx.verifiable: "true"
        io.tcx.deny-owner: all
        io.tcx.name: db
        io.tcx.wrap: 5432=api
    spec:
      runtimeClassName: tcx
      automountServiceAccountToken: false
      containers:
      - name: db
        image: "{{ .Values.tcx.db.images.db }}"
        volumeMounts: [{name: data, mountPath: /data}]
