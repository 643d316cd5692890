# A Coppice fleet in an existing VPC. This makes the machines, and deploy/ansible installs on them.

terraform {
  # For the database's write-only password.
  required_version = ">= 1.11"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
  }
}

provider "aws" {
  region = var.region

  default_tags {
    tags = { coppice = var.name }
  }
}
