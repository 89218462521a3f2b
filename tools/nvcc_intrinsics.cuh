// Intrinsics that nvcc has and clang lacks, declared for clang-tidy.
#pragma once
#pragma clang system_header

template <class T>
__attribute__((device)) T __ldca(const T* from);

template <class T>
__attribute__((device)) void __stwb(T* to, T value);

template <class T>
__attribute__((device)) void __stcg(T* to, T value);
