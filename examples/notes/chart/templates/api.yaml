apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {app: api}
  ports: [{port: 443, targetPort: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api}
spec:
  selector: {matchLabels: {app: api}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata:
      labels: {app: api}
      annotations:
        io.tcx.domain: "{{ .Values.tcx.api.domain }}"
        io.tcx.grant: "{{ .Values.tcx.api.grant }}"
        io.tcx.verifiable: "true"
        io.tcx.deny-owner: all
        io.tcx.tls: "8000"
        io.tcx.tls-name: notes.example
        io.tcx.acme: "true"
        io.tcx.name: api
        io.tcx.wrap-out: 5432=db
    spec:
      runtimeClassName: tcx
      automountServiceAccountToken: false
      containers:
      - name: api
        image: "{{ .Values.tcx.api.images.api }}"
        readinessProbe: {httpGet: {port: 8000, path: /ready}, periodSeconds: 3, timeoutSeconds: 10}
        # Until the Service has stopped sending it connections.
        lifecycle: {preStop: {sleep: {seconds: 10}}}
