apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  MODE: prod
  app.conf: |
    listen 8080
    # not a comment
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector:
    app: shop
  ports:
  - port: 80
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels:
      app: shop
  template:
    metadata:
      labels:
        app: shop
    spec:
      securityContext:
        fsGroup: 2000
      initContainers:
      - name: prepare
        image: r.example/shop:1
        command: [prepare]
        volumeMounts:
        - {name: work, mountPath: /work}
      containers:
      - name: shop
        image: r.example/shop:1
        args: [--mode, $(MODE), --at, $(IP)]
        envFrom:
        - configMapRef: {name: settings}
        env:
        - name: IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        readinessProbe:
          exec:
            command: [check]
        securityContext:
          runAsNonRoot: true
        volumeMounts:
        - {name: work, mountPath: /work}
        - {name: settings, mountPath: /etc/shop}
      - name: proxy
        image: "proxy"
      volumes:
      - name: work
        emptyDir: {}
      - name: settings
        configMap:
          name: settings
          defaultMode: 0400
