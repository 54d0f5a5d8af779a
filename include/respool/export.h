#pragma once

#define RESPOOL_API __attribute__((visibility("default")))
