# Replicas and nodes. They have no user data, so no secret can be read from it.

data "aws_ami" "debian" {
  most_recent = true
  owners      = ["136693071363"] # Debian

  filter {
    name   = "name"
    values = ["debian-12-amd64-*"]
  }
}

locals {
  replicas = {
    for index in range(var.replicas) : "replica-${index + 1}" => {
      role   = "replica"
      type   = var.replica_type
      subnet = element(var.subnet_ids, index)
      disk   = { gib = 100, iops = 3000, throughput = 125 }
    }
  }
  nodes = {
    for name, node in var.nodes : "node-${name}" => {
      role   = "node"
      type   = var.node_type
      subnet = element(var.subnet_ids, node.subnet)
      disk   = { gib = var.node_disk_gib, iops = 12000, throughput = 1000 }
    }
  }
}

resource "aws_instance" "machine" {
  for_each = merge(local.replicas, local.nodes)

  ami                         = data.aws_ami.debian.id
  instance_type               = each.value.type
  subnet_id                   = each.value.subnet
  associate_public_ip_address = false
  vpc_security_group_ids      = [aws_security_group.group[each.value.role].id]
  iam_instance_profile        = aws_iam_instance_profile.machine[each.value.role].name
  key_name                    = var.key_name
  tags                        = { Name = "${var.name}-${each.key}" }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  root_block_device {
    encrypted   = true
    volume_type = "gp3"
    volume_size = each.value.disk.gib
    iops        = each.value.disk.iops
    throughput  = each.value.disk.throughput
  }

  # A new Debian image must not replace every machine at once.
  lifecycle {
    ignore_changes = [ami]
  }
}
