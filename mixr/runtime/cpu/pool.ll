; The thread pool. pool.py lays out its memory, and says how it works.
; Each function is nounwind, so that Windows needs no unwind tables, which the loader may fail to place.

%Job = type { ptr, ptr, ptr, i64, i64 }  ; entry, buffers, scratch, scratch bytes a thread, ranges
%Worker = type { ptr, i64, ptr, i64, i64, i64, [10 x i64] }  ; pool, number, lock, asleep, next, end
%Step = type { ptr, ptr, i64 }  ; entry, buffers, tasks
%Pool = type {
  i64, %Job, [10 x i64],  ; state
  i64, i64, ptr, ptr, ptr, [11 x i64],  ; taken, threads, wait(), wake(), a lock that is never free
  [0 x %Worker]
}

; The state has the workers that are in the job in its low 31 bits, then whether more may join,
; and the job's number above that.

; Run tasks from this thread's own range, and then steal from each of the other ranges.
define internal void @work(ptr %pool, i64 %me) nounwind {
start:
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %job = load %Job, ptr %job.at
  %entry = extractvalue %Job %job, 0
  %buffers = extractvalue %Job %job, 1
  %all = extractvalue %Job %job, 2
  %stride = extractvalue %Job %job, 3
  %ranges = extractvalue %Job %job, 4
  %offset = mul i64 %me, %stride
  %scratch = getelementptr i8, ptr %all, i64 %offset
  br label %range
range:
  %visited = phi i64 [0, %start], [%more, %empty]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, %ranges
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %owner, i32 4
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %owner, i32 5
  %end = load i64, ptr %end.at
  br label %poll
poll:
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %some = icmp slt i64 %seen, %end
  br i1 %some, label %claim, label %empty
claim:
  %task = atomicrmw add ptr %next.at, i64 1 monotonic
  %mine = icmp slt i64 %task, %end
  br i1 %mine, label %call, label %empty
call:
  %after = add i64 %task, 1
  call void %entry(ptr %buffers, ptr %scratch, i64 %task, i64 %after)
  br label %poll
empty:
  %more = add i64 %visited, 1
  %again = icmp slt i64 %more, %ranges
  br i1 %again, label %range, label %done
done:
  ret void
}

; A worker joins each open job once. Between jobs it spins, and then sleeps.
define void @serve(ptr %self) nounwind {
start:
  %pool = load ptr, ptr %self
  %me.at = getelementptr %Worker, ptr %self, i64 0, i32 1
  %me = load i64, ptr %me.at
  %lock.at = getelementptr %Worker, ptr %self, i64 0, i32 2
  %lock = load ptr, ptr %lock.at
  %asleep = getelementptr %Worker, ptr %self, i64 0, i32 3
  %wait.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %wait = load ptr, ptr %wait.at
  br label %poll
poll:
  %last = phi i64 [0, %start], [%last, %join], [%job, %joined], [%last, %spin], [%last, %sleep]
  %spins = phi i64 [0, %start], [0, %join], [0, %joined], [%spun, %spin], [0, %sleep]
  %state = load atomic i64, ptr %pool monotonic, align 8
  %job = lshr i64 %state, 31
  %open = trunc i64 %job to i1
  %new = icmp ne i64 %job, %last
  %wanted = and i1 %open, %new
  br i1 %wanted, label %join, label %spin
join:
  %with = add i64 %state, 1
  %tried = cmpxchg ptr %pool, i64 %state, i64 %with acquire monotonic
  %in = extractvalue { i64, i1 } %tried, 1
  br i1 %in, label %joined, label %poll
joined:
  call void @work(ptr %pool, i64 %me)
  atomicrmw sub ptr %pool, i64 1 release
  br label %poll
spin:
  $PAUSE
  %spun = add i64 %spins, 1
  %keep.spinning = icmp slt i64 %spun, $SPINS
  br i1 %keep.spinning, label %poll, label %sleep
sleep:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 %wait(ptr %lock, i64 -1, i32 0)
  br label %poll
}

; Split the tasks into ranges, open the job, wake the workers, work too, and wait for those that joined.
define internal void @run.parallel(ptr %pool, %Job %job, i64 %tasks) nounwind {
start:
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store %Job %job, ptr %job.at
  %ranges = extractvalue %Job %job, 4
  br label %split
split:
  %range = phi i64 [0, %start], [%next.range, %split]
  %first = phi i64 [0, %start], [%end, %split]
  %next.range = add i64 %range, 1
  %scaled = mul i64 %tasks, %next.range
  %end = udiv i64 %scaled, %ranges
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %range, i32 4
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %range, i32 5
  store i64 %first, ptr %next.at
  store i64 %end, ptr %end.at
  %more = icmp slt i64 %next.range, %ranges
  br i1 %more, label %split, label %open
open:
  atomicrmw add ptr %pool, i64 u0x180000000 seq_cst
  br label %check.worker
check.worker:
  %worker = phi i64 [1, %open], [%next.worker, %awake]
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %worker, i32 3
  %asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %sleeps = trunc i64 %asleep to i1
  br i1 %sleeps, label %wake, label %awake
wake:
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %worker, i32 2
  %lock = load ptr, ptr %lock.at
  %wake.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %waker = load ptr, ptr %wake.at
  call void %waker(ptr %lock)
  br label %awake
awake:
  %next.worker = add i64 %worker, 1
  %others = icmp slt i64 %next.worker, %ranges
  br i1 %others, label %check.worker, label %own
own:
  call void @work(ptr %pool, i64 0)
  atomicrmw sub ptr %pool, i64 u0x80000000 monotonic
  br label %poll
poll:
  %spins = phi i64 [0, %own], [%spun, %spin], [%spun, %nap]
  %state = load atomic i64, ptr %pool acquire, align 8
  %busy = trunc i64 %state to i32
  %idle = icmp eq i32 %busy, 0
  br i1 %idle, label %done, label %spin
spin:
  $PAUSE
  %spun = add i64 %spins, 1
  %keep.spinning = icmp slt i64 %spun, $SPINS
  br i1 %keep.spinning, label %poll, label %nap
nap:  ; The worker may be waiting for this very core.
  %wait.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %wait = load ptr, ptr %wait.at
  %never.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %never = load ptr, ptr %never.at
  call i32 %wait(ptr %never, i64 20, i32 0)
  br label %poll
done:
  ret void
}

; Run each step on the pool, or on this thread alone if it has one task or the pool is taken.
define void @run(ptr %pool, ptr %steps, i64 %count, ptr %scratch, i64 %stride) nounwind {
start:
  %taken = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %threads = load i64, ptr %threads.at
  br label %next
next:
  %i = phi i64 [0, %start], [%after, %shared], [%after, %serial]
  %after = add i64 %i, 1
  %some = icmp slt i64 %i, %count
  br i1 %some, label %launch, label %done
launch:
  %step.at = getelementptr %Step, ptr %steps, i64 %i
  %step = load %Step, ptr %step.at
  %entry = extractvalue %Step %step, 0
  %buffers = extractvalue %Step %step, 1
  %tasks = extractvalue %Step %step, 2
  %ranges = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %several = icmp sgt i64 %ranges, 1
  br i1 %several, label %take, label %serial
take:
  %tried = cmpxchg ptr %taken, i64 0, i64 1 acquire monotonic
  %ours = extractvalue { i64, i1 } %tried, 1
  br i1 %ours, label %shared, label %serial
shared:
  %job0 = insertvalue %Job poison, ptr %entry, 0
  %job1 = insertvalue %Job %job0, ptr %buffers, 1
  %job2 = insertvalue %Job %job1, ptr %scratch, 2
  %job3 = insertvalue %Job %job2, i64 %stride, 3
  %job = insertvalue %Job %job3, i64 %ranges, 4
  call void @run.parallel(ptr %pool, %Job %job, i64 %tasks)
  store atomic i64 0, ptr %taken release, align 8
  br label %next
serial:
  call void %entry(ptr %buffers, ptr %scratch, i64 0, i64 %tasks)
  br label %next
done:
  ret void
}
