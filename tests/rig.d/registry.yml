version: 0.1
storage:
  filesystem: {}
  delete:
    enabled: true
http:
  addr: 127.0.0.1:5000
