__global__ void later() {}
