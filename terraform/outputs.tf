output "balancer" {
  description = "Point DOMAIN and *.DOMAIN at this name."
  value       = aws_lb.replicas.dns_name
}

output "inventory" {
  description = "For deploy/ansible. It holds no secret."
  value = yamlencode({
    all = {
      vars = {
        ansible_user               = "admin"
        coppice_database_url       = "postgres://coppice:{{ coppice_database_password }}@${aws_db_instance.catalog.endpoint}/coppice?sslmode=verify-full&sslrootcert=/etc/coppice/database-ca.pem"
        coppice_store_url          = "s3://${aws_s3_bucket.store.bucket}/${local.prefix}"
        coppice_servers            = ["${aws_lb.replicas.dns_name}:${local.listeners.fleet}"]
        coppice_telemetry_address  = "0.0.0.0"
        coppice_server_environment = { AWS_REGION = var.region }
        coppice_node_environment   = { AWS_REGION = var.region }
      }
    }
    replicas = { hosts = { for name in keys(local.replicas) : name => { ansible_host = aws_instance.machine[name].private_ip } } }
    nodes    = { hosts = { for name in keys(local.nodes) : name => { ansible_host = aws_instance.machine[name].private_ip } } }
  })
}
