encryptionsalt: v1:r18FfXbEaTI=:v1:/4NzeNnaNnmUsCvh:xxiU/A7EM7Ecqby8dTpJeTVIaSHEgQ==
config:
  gpubench:card: rx7900xtx
  gpubench:cloud: ssh
  # Name your box: pulumi config set host user@name:port -s rx7900xtx
