# A broker, two servers and a coordinator, for the fleet folder $FLEET. See docs/devices.md.
name: fedbus

x-daemon: &daemon
  build: { context: .., dockerfile: deploy/Dockerfile }
  user: ${OWNER:?Set OWNER to the uid:gid of the fleet folder}
  environment: { FEDBUS_BROKER: "mqtts://broker:8883" }
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  broker:
    <<: *daemon
    command: fleet serve /fleet
    volumes: ["${FLEET:?Set FLEET to the full path of the fleet folder}:/fleet"]
    ports: ["8883:8883"]
  server-1:
    <<: *daemon
    command: server --kit /kit
    volumes: ["${FLEET}/kits/server-1:/kit:ro", "server-1:/state"]
  server-2:
    <<: *daemon
    command: server --kit /kit
    volumes: ["${FLEET}/kits/server-2:/kit:ro", "server-2:/state"]
  coordinator-1:
    <<: *daemon
    command: coordinator --kit /kit
    volumes: ["${FLEET}/kits/coordinator-1:/kit:ro", "coordinator-1:/state"]

volumes:
  server-1:
  server-2:
  coordinator-1:
