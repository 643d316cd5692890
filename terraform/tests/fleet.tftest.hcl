# These run against a mock provider, which has the real one's schema and calls nothing.

mock_provider "aws" {
  mock_resource "aws_s3_bucket" {
    defaults = { arn = "arn:aws:s3:::bucket", bucket = "bucket" }
  }

  mock_resource "aws_lb" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-east-1:123456789012:loadbalancer/net/coppice/1", dns_name = "balancer.test" }
  }

  mock_resource "aws_lb_target_group" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-east-1:123456789012:targetgroup/coppice/1" }
  }
}

variables {
  region            = "us-east-1"
  vpc_id            = "vpc-1"
  subnet_ids        = ["subnet-a", "subnet-b"]
  client_cidrs      = ["10.1.0.0/16"]
  admin_cidrs       = ["10.2.0.0/24"]
  monitoring_cidrs  = ["10.3.0.0/24"]
  key_name          = "admin"
  database_password = "notarealpassword0123456789"
}

run "fleet" {
  assert {
    condition = {
      for role, policy in aws_iam_role_policy.store : role => flatten(jsondecode(policy.policy).Statement[*].Action)
      } == {
      node    = ["s3:GetObject", "s3:PutObject", "s3:ListBucket"]
      replica = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:ListBucket"]
    }
    error_message = "Only replicas may delete, and neither role may do more than use the store."
  }

  assert {
    condition = alltrue([
      for policy in aws_iam_role_policy.store :
      jsondecode(policy.policy).Statement[*].Resource == ["arn:aws:s3:::bucket/store/*", "arn:aws:s3:::bucket"]
    ])
    error_message = "The roles must reach only the store."
  }

  assert {
    condition = toset(keys(aws_vpc_security_group_ingress_rule.flow)) == toset([
      "10.1.0.0/16 to balancer:443", "node to balancer:7701",
      "balancer to replica:443", "balancer to replica:7701", "balancer to replica:7703",
      "replica to node:7702", "replica to database:5432",
      "10.2.0.0/24 to replica:22", "10.2.0.0/24 to node:22",
      "10.3.0.0/24 to replica:7703", "10.3.0.0/24 to node:7704",
    ])
    error_message = "The ports that are open have changed."
  }

  assert {
    condition = alltrue([
      for machine in aws_instance.machine :
      machine.user_data == null && !machine.associate_public_ip_address &&
      machine.metadata_options[0].http_tokens == "required" && machine.root_block_device[0].encrypted
    ])
    error_message = "Machines must be private and encrypted, with IMDSv2 and no user data."
  }

  assert {
    condition     = aws_instance.machine["replica-1"].subnet_id != aws_instance.machine["replica-2"].subnet_id
    error_message = "Replicas must be spread over the zones."
  }

  assert {
    condition     = alltrue([for listener in aws_lb_listener.replicas : listener.protocol == "TCP"]) && length(aws_lb_target_group_attachment.replicas) == 4
    error_message = "The balancer must pass both ports through to both replicas."
  }

  assert {
    condition     = aws_db_instance.catalog.storage_encrypted && aws_db_instance.catalog.deletion_protection && !aws_db_instance.catalog.publicly_accessible
    error_message = "The database must be encrypted, protected and private."
  }

  assert {
    condition     = aws_db_instance.catalog.password == null && !strcontains(output.inventory, "notarealpassword")
    error_message = "The password must stay out of the state."
  }

  assert {
    condition     = keys(yamldecode(output.inventory).nodes.hosts) == ["node-1", "node-2"] && yamldecode(output.inventory).all.vars.coppice_servers == ["balancer.test:7701"]
    error_message = "The inventory must list the nodes, and send them to the balancer."
  }
}

run "refuses_a_virtual_node" {
  command = plan

  variables {
    node_type = "m7i.24xlarge"
  }

  expect_failures = [var.node_type]
}

run "refuses_an_arm_node" {
  command = plan

  variables {
    node_type = "m7gd.metal"
  }

  expect_failures = [var.node_type]
}

run "refuses_ssh_and_metrics_for_everyone" {
  command = plan

  variables {
    admin_cidrs      = ["0.0.0.0/0"]
    monitoring_cidrs = ["0.0.0.0/0"]
  }

  expect_failures = [var.admin_cidrs, var.monitoring_cidrs]
}
