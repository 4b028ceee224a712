encryptionsalt: v1:r18FfXbEaTI=:v1:/4NzeNnaNnmUsCvh:xxiU/A7EM7Ecqby8dTpJeTVIaSHEgQ==
config:
  gpubench:card: a100
  gpubench:budgetUsd: 2
