// Each thread's last error message. Only a library's generated entry unit includes this.
//
// It is not thread_local: in a library that dlopen loaded, glibc allocates those on first use, and aborts
// the process if it cannot.
#pragma once

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "doccc/engine.h"

namespace doccc {

// Keys are few, so a library takes one only once it has failed.
static pthread_once_t message_key_once = PTHREAD_ONCE_INIT;
static pthread_key_t message_key;
static bool has_message_key;
static bool has_lost_message;

static void create_message_key() {
  __atomic_store_n(&has_message_key, pthread_key_create(&message_key, free) == 0, __ATOMIC_RELEASE);
}

static char* own_message() {
  if (!__atomic_load_n(&has_message_key, __ATOMIC_ACQUIRE)) return nullptr;
  return static_cast<char*>(pthread_getspecific(message_key));
}

__attribute__((destructor)) static void delete_message_key() {
  free(own_message());
  if (__atomic_exchange_n(&has_message_key, false, __ATOMIC_ACQ_REL)) pthread_key_delete(message_key);
}

// This thread's room for a message, or null if there is no memory for one.
static char* message_room(size_t bytes) {
  pthread_once(&message_key_once, create_message_key);
  if (char* room = own_message()) return room;
  if (!__atomic_load_n(&has_message_key, __ATOMIC_ACQUIRE)) return nullptr;
  char* room = static_cast<char*>(malloc(bytes));
  if (room && pthread_setspecific(message_key, room) == 0) return room;
  free(room);
  return nullptr;
}

int fail(int status, const char* format, ...) {
  // The arguments may point into the last message.
  char message[1024] = {};
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  if (char* room = message_room(sizeof message)) {
    memcpy(room, message, sizeof message);
  } else {
    __atomic_store_n(&has_lost_message, true, __ATOMIC_RELAXED);
  }
  return status;
}

static const char* last_error() {
  if (const char* message = own_message()) return message;
  return __atomic_load_n(&has_lost_message, __ATOMIC_RELAXED) ? "no memory is left, even for a message" : "";
}

}  // namespace doccc
