encryptionsalt: v1:r18FfXbEaTI=:v1:/4NzeNnaNnmUsCvh:xxiU/A7EM7Ecqby8dTpJeTVIaSHEgQ==
config:
  gpubench:card: mi300x
  gpubench:cloud: runpod
  gpubench:budgetUsd: 3
  gpubench:diskGb: 60
