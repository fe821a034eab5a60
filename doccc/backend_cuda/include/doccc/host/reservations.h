// What a call keeps when the caller captures it into a CUDA graph of its own.
//
// That graph may be replayed at any time, even after the context has been destroyed and the library closed.
// So it owns a reservation, as a CUDA user object: a workspace that no other call uses, and a hold on the
// kernels and the weights.
//
// A user object's destructor may not call CUDA. Nor may it be this library's code, which could be unloaded
// before it has returned. So the destructor is libc's sem_post, and a thread looks at the semaphores from
// time to time. That reaper thread keeps the library loaded, and ends with the last reservation.
#pragma once

#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "doccc/host/shared_state.h"
#include "doccc/host/workspace.h"

namespace doccc {

// Streams of one capture may run side by side, so each has a reservation.
struct Reservation {
  SharedState* shared;
  cuuint64_t capture;
  CUstream stream;
  Workspace workspace;
  sem_t graph_is_gone;
  Reservation* next;
};

constexpr int kReaperSleepMicroseconds = 50'000;

// The mutex guards all of these.
static pthread_mutex_t reservations_mutex = PTHREAD_MUTEX_INITIALIZER;
static Reservation* reservations;
static bool has_reaper;
static bool is_exiting;
static bool has_library_key;
static pthread_key_t library_key;  // the reaper's handle of this library

// A function of libc's that takes one pointer, as a destructor.
template <class Argument>
auto as_destructor(int (*function)(Argument*)) {
  return reinterpret_cast<void (*)(void*)>(reinterpret_cast<void (*)()>(function));
}

inline void discard(Reservation* reservation) {
  {
    ContextScope scope(reservation->shared->gpu->context);
    RelaxedCapture relaxed;
    close(reservation->workspace);
  }
  release(reservation->shared);
  sem_destroy(&reservation->graph_is_gone);
  free(reservation);
}

// Needs the mutex.
inline void reap() {
  for (Reservation** link = &reservations; Reservation* reservation = *link;) {
    if (sem_trywait(&reservation->graph_is_gone) == 0) {
      *link = reservation->next;
      discard(reservation);
    } else {
      link = &reservation->next;
    }
  }
}

// Frees the reservations whose graphs are gone, without waiting for the reaper to wake.
inline void free_unused_reservations() {
  Lock lock(reservations_mutex);
  reap();
}

// A thread cannot close the library that it runs in, so it leaves that to its key's destructor.
static void* run_reaper(void* library) {
  for (;;) {
    usleep(kReaperSleepMicroseconds);
    Lock lock(reservations_mutex);
    if (is_exiting) return nullptr;
    reap();
    if (reservations) continue;
    has_reaper = false;
    pthread_setspecific(library_key, library);
    return nullptr;
  }
}

// Runs when the library is unloaded, and at exit before the driver shuts down, which the reaper must not see.
static void stop_reaping() {
  if (forked) return;
  Lock lock(reservations_mutex);
  is_exiting = true;
  pthread_key_delete(library_key);
}

// Another handle of this library, or null if its objects were linked into the program itself.
inline void* open_own_library() {
  Dl_info own;
  return dladdr(&kLibrary, &own) ? dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD) : nullptr;
}

// Needs the mutex.
inline int start_reaper() {
  if (has_reaper) return DOCCC_OK;
  if (!has_library_key) {
    has_library_key = pthread_key_create(&library_key, as_destructor(dlclose)) == 0;
    if (!has_library_key || atexit(stop_reaping) != 0) {
      return fail(DOCCC_OUT_OF_MEMORY, "there is no memory left to watch a captured graph");
    }
  }
  void* const library = open_own_library();
  sigset_t all, before;  // signals are for the application's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  has_reaper = pthread_create(&thread, nullptr, run_reaper, library) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (has_reaper) {
    pthread_detach(thread);
    return DOCCC_OK;
  }
  if (library) dlclose(library);
  return fail(DOCCC_OUT_OF_MEMORY, "cannot start the thread that frees a captured graph's memory");
}

inline int prepare(Reservation& reservation, const Call& call, CUuserObject& object) {
  DOCCC_TRY(start_reaper());
  DOCCC_TRY(open(reservation.workspace, *reservation.shared->gpu->code[call.function].plan));
  DOCCC_TRY(make_room(reservation.workspace, call));
  return check(driver.create_user_object(&object, &reservation.graph_is_gone, as_destructor(sem_post), 1,
                                         CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
               "tie a workspace to the graph");
}

// The workspace for a context's calls of one function in one capture and on one stream. Captured launches
// hold its addresses, so it cannot grow, and a call that needs more gets another.
inline int reserve(SharedState* shared, const Capture& capture, const Call& call, Workspace*& workspace) {
  const CUstream stream = stream_of(call);
  Lock lock(reservations_mutex);
  reap();
  for (Reservation* known = reservations; known; known = known->next) {
    if (known->shared != shared || known->capture != capture.id || known->stream != stream) continue;
    if (known->workspace.plan != shared->gpu->code[call.function].plan) continue;
    if (!has_room(known->workspace, call)) continue;
    workspace = &known->workspace;
    return DOCCC_OK;
  }

  Reservation* reservation;
  DOCCC_TRY(allocate_zeros(reservation));
  *reservation = {shared, capture.id, stream, {}, {}, reservations};
  retain(shared);
  sem_init(&reservation->graph_is_gone, 0, 0);
  RelaxedCapture relaxed;
  CUuserObject object;
  if (const int status = prepare(*reservation, call, object)) {
    discard(reservation);
    return status;
  }
  reservations = reservation;
  workspace = &reservation->workspace;
  const CUresult retained = driver.retain_user_object(capture.graph, object, 1, 0);
  driver.release_user_object(object, 1);
  if (retained != CUDA_SUCCESS) reservation->capture = 0;  // it will be reaped, so no later call may find it
  return check(retained, "tie a workspace to the graph");
}

}  // namespace doccc
