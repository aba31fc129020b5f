# Runs the application from a sealed image. Its grant gives it the password.
services:
  app:
    image: ${SEALED_APP:?name the sealed image}
    build: !reset null
    environment: !reset {}
