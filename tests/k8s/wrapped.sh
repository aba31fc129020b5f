# shellcheck shell=bash
# Wrapped ports between granted pods.

wrapped_pods() {
    cat <<END
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {app: api}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Pod
metadata:
  name: api
  labels: {app: api}
  annotations: {io.tcx.name: api, io.tcx.wrap: 8080=web}
spec:
  containers:
  - name: api
    image: $REGISTRY/busybox
    command: [sh, -c, 'cd /tmp; echo private >page; until [ -e go ]; do sleep 1; done; exec httpd -f -p 8080']
    ports: [{name: http, containerPort: 8080}]
    startupProbe: {tcpSocket: {port: http}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 300}
    readinessProbe: {httpGet: {port: http, path: /ready}, periodSeconds: 2, timeoutSeconds: 10}
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  annotations: {io.tcx.name: web, io.tcx.wrap-out: '80:8080=api'}
spec:
  containers:
  - {name: web, image: $REGISTRY/busybox, command: [sleep, '600']}
END
}

full_a_wrapped_port_is_probed_and_reached_through_its_service() {
    local service
    wrapped_pods | tcx grant -f - | apply
    service=$(field service/api .spec.clusterIP)
    ready web
    await_described api 'Startup probe failed: HTTP probe failed with statuscode: 503'
    tcx exec default/api touch /tmp/go
    await_described api 'Readiness probe failed: HTTP probe failed with statuscode: 404'
    tcx exec default/api touch /tmp/ready
    ready api

    slowly prints private tcx exec default/web -- wget -T 20 -qO- "$service/page"
    assert_eq '' "$(curl --silent --noproxy '*' --max-time 20 "$service/page")"
    has_failed default/api 'plain traffic was dropped'

    # The cluster leads the Service to a pod of its own.
    pod impostor runc <<<"containers: [{name: a, image: $REGISTRY/busybox, command: [sh, -c, 'nc -ll -p 8080 -e echo plain']}]"
    kubectl patch service api --patch '{"spec": {"selector": {"app": "impostor"}}}'
    ready impostor
    slowly prints 'Connection reset' tcx exec default/web -- wget -T 20 -qO- "$service/page"
    has_failed default/web 'no VM of this domain answers there'
}
