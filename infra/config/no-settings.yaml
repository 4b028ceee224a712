encryptionsalt: v1:r18FfXbEaTI=:v1:/4NzeNnaNnmUsCvh:xxiU/A7EM7Ecqby8dTpJeTVIaSHEgQ==
