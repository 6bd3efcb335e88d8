format-version: 1
model: org/name
max-model-len: 512
enable-prefix-caching: false
allowed-origins: [http://a.example]
